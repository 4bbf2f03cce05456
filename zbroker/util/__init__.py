"""Small general-purpose classes that several packages share. They import nothing from the broker and do no I/O."""
