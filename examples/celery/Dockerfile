FROM python:3.13-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir --requirement requirements.txt
COPY tasks.py .
USER nobody
# A list, so that no shell stands between Celery and its stop signal.
CMD ["python3", "-m", "celery", "--app", "tasks", "worker"]
