// Package metrics turns what a rank does into Prometheus metrics.
package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Calls counts and times calls by collective and algorithm. The caller's label
// is left out, since it may differ in every call.
type Calls struct {
	total, bytes *prometheus.CounterVec
	duration     *prometheus.HistogramVec

	mu     sync.RWMutex
	series map[kind]*series
}

type kind struct{ collective, algorithm string }

// series saves looking up label values, which allocates.
type series struct {
	ok, failed, sent, received prometheus.Counter
	duration                   prometheus.Observer
}

// NewCalls registers the metrics of calls.
func NewCalls(registry *prometheus.Registry) *Calls {
	c := &Calls{
		total: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "rankmesh_calls_total", Help: "Calls that have ended.",
		}, []string{"collective", "algorithm", "result"}),
		bytes: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "rankmesh_call_bytes_total", Help: "Bytes in the buffers of successful calls.",
		}, []string{"collective", "algorithm", "direction"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "rankmesh_call_duration_seconds", Help: "Time that successful calls took, waiting included.",
			Buckets: prometheus.ExponentialBuckets(10e-6, 2, 24), // 10 µs to 84 s
		}, []string{"collective", "algorithm"}),
		series: make(map[kind]*series),
	}
	registry.MustRegister(c.total, c.bytes, c.duration)
	return c
}

// Observe records a call. Only the first of its kind allocates.
func (c *Calls) Observe(collective, algorithm string, sent, received int, elapsed time.Duration, err error) {
	s := c.of(kind{collective, algorithm})
	if err != nil {
		s.failed.Inc()
		return
	}
	s.ok.Inc()
	s.sent.Add(float64(sent))
	s.received.Add(float64(received))
	s.duration.Observe(elapsed.Seconds())
}

func (c *Calls) of(k kind) *series {
	c.mu.RLock()
	s := c.series[k]
	c.mu.RUnlock()
	if s != nil {
		return s
	}
	s = &series{
		ok:       c.total.WithLabelValues(k.collective, k.algorithm, "ok"),
		failed:   c.total.WithLabelValues(k.collective, k.algorithm, "error"),
		sent:     c.bytes.WithLabelValues(k.collective, k.algorithm, "send"),
		received: c.bytes.WithLabelValues(k.collective, k.algorithm, "recv"),
		duration: c.duration.WithLabelValues(k.collective, k.algorithm),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.series[k] = s
	return s
}
