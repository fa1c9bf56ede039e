#!/bin/sh
# A CI job: tune briefly, and fail if the model has become slower than the baseline's.
#
#     examples/ci/smoke.sh model.onnx --dim batch_size=1 --time-budget 2m
#
# The arguments are those of `tunecli tune`. The first run on a machine becomes its baseline.
#
#     CACHE            the folder to keep between jobs, with the library and the baseline
#     RESULTS          the folder for this job's log and reports
#     MAX_REGRESSION   the slow-down that fails the job, in percent
#     NEW_BASELINE=1   accept this run as the baseline, however it compares
set -eu

cache=${CACHE:-.tunecli-cache}
results=${RESULTS:-tuning-results}
baseline=$cache/baseline.jsonl
log=$results/run.jsonl
[ $# -gt 0 ] || set -- matmul:m=128,k=384,n=384 --trials 24
mkdir -p "$cache" "$results"

# The cached library starts the search from the best known configs. Without --retune it would skip
# those tasks, and the check below would compare old times with themselves.
tunecli tune "$@" --output "$log" --overwrite --library "$cache/library" --retune

set -- --html "$results/report.html" --csv "$results/trials.csv"
if [ -f "$baseline" ] && [ "${NEW_BASELINE:-0}" != 1 ]; then
    # The baseline stays as it is, so that many small slow-downs add up to a failure.
    tunecli report "$log" "$@" --baseline "$baseline" --max-regression "${MAX_REGRESSION:-10}"
else
    tunecli report "$log" "$@" > /dev/null
    # A run that cannot even be checked against itself has timed nothing.
    if ! tunecli report "$log" --baseline "$log" --max-regression 100 > /dev/null 2>&1; then
        echo "This run timed nothing, so it is no baseline; give it more time or trials." >&2
        exit 2
    fi
    cp "$log" "$baseline"
    echo "This run is now the baseline: $baseline"
fi
