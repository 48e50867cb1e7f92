class Cluster:
    embedded = True

    def __init__(self, display):
        pass

    def close(self):
        pass


def inside_job_upload(path):
    return False
