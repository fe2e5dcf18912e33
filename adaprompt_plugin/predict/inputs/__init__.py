"""What a user brings: images, class files and labels."""
