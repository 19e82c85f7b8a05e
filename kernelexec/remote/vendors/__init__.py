"""Sessions in vendors' hosted sandboxes, through their official clients."""
