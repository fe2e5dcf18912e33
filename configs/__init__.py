"""The shipped configs, installed as `adaprompt_plugin.configs`."""
