"""Several hosts on one machine, with an S3 server and nginx, in a network that has no way out."""
