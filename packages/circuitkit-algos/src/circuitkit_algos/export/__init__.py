"""Write a changed model as a stock Hugging Face checkpoint."""
