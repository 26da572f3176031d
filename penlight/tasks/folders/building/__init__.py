"""What tasks share as they are exported."""
