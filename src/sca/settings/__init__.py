"""What a user can set: YAML in, validated experiments and runs out."""
