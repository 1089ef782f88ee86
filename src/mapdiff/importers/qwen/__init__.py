"""The importer of the Qwen study's stored prompts, captures and generations."""
