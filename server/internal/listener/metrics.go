package listener

import (
	"sync/atomic"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
)

// rpcMetrics are go-grpc-middleware's metrics of a host's servers.
type rpcMetrics struct {
	*grpcprom.ServerMetrics
	// shared is for the program's registry, which may get the same metrics of the
	// program's own servers, before or after ours. So it claims no names, and a
	// label keeps its series apart.
	shared *unchecked
}

func newRPCMetrics() *rpcMetrics {
	m := &rpcMetrics{ServerMetrics: grpcprom.NewServerMetrics(grpcprom.WithServerHandlingTimeHistogram()), shared: new(unchecked)}
	m.shared.Store(new(prometheus.WrapCollectorWith(prometheus.Labels{"grpc_server": "rankmesh"}, m.ServerMetrics)))
	return m
}

// unchecked passes on a collector's metrics without describing them. A registry
// cannot drop such a collector, so it is emptied instead.
type unchecked struct {
	atomic.Pointer[prometheus.Collector]
}

func (*unchecked) Describe(chan<- *prometheus.Desc) {}

func (u *unchecked) Collect(out chan<- prometheus.Metric) {
	if c := u.Load(); c != nil {
		(*c).Collect(out)
	}
}
