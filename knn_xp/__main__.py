"""``python -m knn_xp`` is the same as ``knn-xp``."""

from knn_xp.cli import main

if __name__ == "__main__":
    main()
