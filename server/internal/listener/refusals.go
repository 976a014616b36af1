package listener

import (
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// logEvery spaces the warnings about one kind of refusal.
const logEvery = time.Minute

// refusals counts every refusal, and logs few enough that a flood of them
// cannot fill the disk.
type refusals struct {
	logger *slog.Logger
	total  *prometheus.CounterVec

	mu     sync.Mutex
	logged map[string]time.Time
}

func newRefusals(logger *slog.Logger, registry *prometheus.Registry) *refusals {
	r := &refusals{logger: logger, logged: make(map[string]time.Time)}
	r.total = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "rankmesh_refusals_total", Help: "Connections and calls turned away.",
	}, []string{"reason"})
	if registry != nil {
		registry.MustRegister(r.total)
	}
	return r
}

func (r *refusals) add(reason string, from net.Addr, detail string) {
	r.total.WithLabelValues(reason).Inc()
	r.mu.Lock()
	due := time.Since(r.logged[reason]) >= logEvery
	if due {
		r.logged[reason] = time.Now()
	}
	r.mu.Unlock()
	if due {
		r.logger.Warn("refused a caller", "reason", reason, "from", fmt.Sprint(from), "detail", detail)
	}
}
