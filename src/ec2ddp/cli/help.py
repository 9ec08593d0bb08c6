"""`--help` with a command's options grouped by purpose, the everyday ones first, and an example for each."""

from typing import Any, NamedTuple

from typer.core import TyperCommand


class Group(NamedTuple):
    title: str
    example: str
    # Its first option says whether a command has the group at all. Options in no group come last.
    options: str


GROUPS = (
    Group(
        "Everyday",
        "ec2ddp train train.py --checkpoint ckpt -- --lr 0.1",
        "checkpoint label detach finish_by steps no_fetch env secret data",
    ),
    Group(
        "The machines",
        "ec2ddp up --nodes 2 --gpus H100:8 --region us-east-1,us-west-2 --wait 6h --budget 500",
        "nodes gpus instance_type wait budget spot local",
    ),
    Group(
        "Launching",
        "ec2ddp train --command 'torchrun train.py config/gpt2.py'",
        "command module launcher accelerate_config nproc_per_node rank_args project",
    ),
    Group(
        "The environment",
        "ec2ddp train train.py --requirements uv.lock --extra cu128",
        "requirements extra group setup no_setup image python activate",
    ),
    Group(
        "Going on after a failure",
        "ec2ddp train sft.py --checkpoint out --restarts 3 --resume-args '--resume_from_checkpoint {latest}'",
        "restarts resume_args from_run fresh per_node hang_timeout save_every mirror_every nccl_debug",
    ),
    Group("Debugging", "ec2ddp train train.py --debug", "debug keep"),
    Group(
        "Many runs",
        "ec2ddp train train.py --sweep lr=0.1,0.01 --gpus-per-run 1 --enqueue",
        "sweep enqueue after gpus_per_run notify",
    ),
    Group("Limits", "ec2ddp up --ttl 12h --idle 30m", "ttl idle on_deadline price"),
    Group(
        "Overnight",
        "ec2ddp up --spot --fallback on-demand --unattended --store s3://BUCKET --when-done down",
        "unattended fallback when_done store bastion_disk",
    ),
    Group("Machines of your own", "ec2ddp up --hosts me@gpu1,gpu2", "hosts"),
    Group(
        "Images, disks and the network",
        "ec2ddp up --disk 500 --subnet subnet-0123456789abcdef0 --efa",
        "disk ami ssh_user preset instance_profile capacity_reservation efa subnet private ssh_cidr "
        "bastion bastion_type tags",
    ),
)


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        if self.name == "submit":  # The examples would not be its own.
            return super().format_options(ctx, formatter)
        left = {one.name: record for one in self.get_params(ctx) if (record := one.get_help_record(ctx))}
        sections = [("Arguments", "", [left.pop("words")])] if "words" in left else []
        for title, example, options in GROUPS:
            if (names := options.split())[0] in left:
                sections.append((title, example, [left.pop(name) for name in names if name in left]))
        for title, example, records in [
            *sections,
            ("Which cluster, and how to answer", "", list(left.values())),
        ]:
            with formatter.section(title):
                if example:
                    formatter.write(f"  $ {example}\n")
                formatter.write_dl(records)
        return None
