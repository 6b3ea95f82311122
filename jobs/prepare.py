#!/usr/bin/env python
"""`forge-ray prepare` as a Ray job. It takes the same arguments:

ray job submit --working-dir . -- python jobs/prepare.py s3://b/raw --output s3://b/data --tokenizer gpt2
"""

import sys

from forge_ray.cli import app_main

if __name__ == "__main__":
    sys.argv.insert(1, "prepare")
    app_main()
