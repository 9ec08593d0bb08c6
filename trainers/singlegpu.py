"""Train in one process, on a GPU if there is one.

python singlegpu.py 50 10
"""

from trainkit import toy
from trainkit.errors import run
from trainkit.world import Place, join


def main() -> None:
    args = toy.parser(__doc__).parse_args()
    with join(Place()) as world:
        toy.train(world, args, resume=False)


if __name__ == "__main__":
    run(main)
