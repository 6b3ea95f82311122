"""The public names of the building blocks for a model of your own. The code is in `models/`.

Runs store the code that imports these names, so none of them may change.
"""
