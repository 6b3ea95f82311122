from forge_ray.cli import app_main

app_main()
