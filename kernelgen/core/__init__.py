"""What every stage needs: errors, a project on disk, its card, files and child processes."""
