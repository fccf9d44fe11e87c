"""`python -m epkit_etw` prints the path of the profile for Windows Performance Recorder."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).with_name("epkit.wprp"))
