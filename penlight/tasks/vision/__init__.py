"""Photos in; labels, boxes, masks or embeddings out. docs/tasks.md describes them. Only converting needs torch."""
