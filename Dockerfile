FROM python:3.12 AS build
COPY . /src
RUN python -m venv /opt/paradraft && /opt/paradraft/bin/pip install --no-cache-dir /src

FROM python:3.12-slim
COPY --from=build /opt/paradraft /opt/paradraft
RUN useradd --create-home paradraft && install -d -o paradraft /models
USER paradraft
ENV PATH=/opt/paradraft/bin:$PATH HF_HOME=/models
EXPOSE 8000
ENTRYPOINT ["paradraft"]
CMD ["serve", "--host", "0.0.0.0"]
