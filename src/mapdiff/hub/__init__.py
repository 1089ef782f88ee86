"""Where models and stored files come from, and the device that models go onto."""

from mapdiff.hub.finding import fetch, fetch_files, fetch_sae, folder_hashes, local_folder, name_of
from mapdiff.hub.remote import latest_revision

__all__ = ["fetch", "fetch_files", "fetch_sae", "folder_hashes", "latest_revision", "local_folder", "name_of"]
