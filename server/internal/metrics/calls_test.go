package metrics_test

import (
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rankmesh/rankmesh/server/internal/metrics"
)

func TestObserveDoesNotAllocate(t *testing.T) {
	calls := metrics.NewCalls(prometheus.NewRegistry())
	if n := testing.AllocsPerRun(100, func() { calls.Observe("allreduce", "ring", 8, 8, time.Millisecond, nil) }); n != 0 {
		t.Errorf("%v allocations a call", n)
	}
}

func BenchmarkObserve(b *testing.B) {
	calls := metrics.NewCalls(prometheus.NewRegistry())
	for b.Loop() {
		calls.Observe("allreduce", "ring", 8, 8, time.Millisecond, nil)
	}
}
