"""Whether AWS can be asked at all, for commands that are of use without it."""


def has_aws_credentials(profile: str | None) -> bool:
    """Say whether credentials are set up. Broken ones count, so that the call that uses them says why."""
    import botocore.exceptions
    import botocore.session

    try:
        return botocore.session.Session(profile=profile).get_credentials() is not None
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return True
