FROM ann-benchmarks

COPY ann_benchmarks/algorithms/hashindex/hashindex-*.whl /tmp/
RUN pip install --no-cache-dir /tmp/hashindex-*.whl
RUN python -c 'from hashindex import Index'
