"""The jobs as tasks of the example's application."""

import jobs
from tasks import app

job = app.task(name="job")(jobs.run)

if __name__ == "__main__":
    jobs.send(lambda arguments, delay: job.apply_async(arguments, countdown=delay))
