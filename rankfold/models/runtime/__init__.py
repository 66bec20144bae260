"""The compressed modules. Every output folder gets a copy of these files, so they import only each other,
torch and transformers."""
