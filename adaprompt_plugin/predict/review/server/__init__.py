"""`adaprompt review`: a review behind a page in the browser."""
