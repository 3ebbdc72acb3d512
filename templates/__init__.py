"""What a project gets: `project/` is rendered, and `package/` is copied."""
