FROM python:3.14-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
WORKDIR /opt/splitaudit

# Dependencies get a layer of their own, so that a change to the source does not install torch again.
COPY pyproject.toml ./
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
      > requirements.txt \
 && pip install -r requirements.txt

COPY . ./
# A new volume copies the permissions of its mount point, and RUN_AS may name any user.
RUN pip install --no-deps . \
 && mkdir -p -m 1777 /parties/server /parties/clients /parties/attackers

# The image has no C compiler, without which torch cannot build its Triton kernels for a GPU.
ENV TORCH_DISABLE_NATIVE_JIT=1
# glibc would otherwise map and unmap every large tensor and message.
ENV HOME=/tmp USER=splitaudit SPLITAUDIT_DATA=/data \
    MALLOC_MMAP_THRESHOLD_=268435456 MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_TOP_PAD_=67108864 MALLOC_ARENA_MAX=2
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["splitaudit"]
CMD ["--help"]
