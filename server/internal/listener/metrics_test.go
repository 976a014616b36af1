package listener

import (
	"testing"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

func TestMetricsShareARegistryWithTheProgramsMiddleware(t *testing.T) {
	for name, programFirst := range map[string]bool{"program first": true, "rank first": false} {
		t.Run(name, func(t *testing.T) {
			// The program serves health too, so its series have the labels of the rank's.
			own, server := grpcprom.NewServerMetrics(grpcprom.WithServerHandlingTimeHistogram()), grpc.NewServer()
			defer server.Stop()
			grpc_health_v1.RegisterHealthServer(server, health.NewServer())
			own.InitializeMetrics(server)

			registry := prometheus.NewPedanticRegistry()
			if programFirst {
				must(t, registry.Register(own))
			}
			h, _ := serve(t, Options{Registerer: registry})
			if !programFirst {
				must(t, registry.Register(own))
			}
			h.refusals.add("access", nil, "")
			must(t, call(t.Context(), dial(t, h.Addr(), nil), check, nil))

			for _, open := range []bool{true, false} {
				families, err := registry.Gather()
				must(t, err)
				series := map[string]int{}
				for _, f := range families {
					series[f.GetName()] = len(f.GetMetric())
				}
				ours := 0
				if open {
					ours = 1
				}
				if series["rankmesh_refusals_total"] != ours || series["grpc_server_started_total"] != len(server.GetServiceInfo()["grpc.health.v1.Health"].Methods)+ours {
					t.Errorf("open=%v: the series are %v", open, series)
				}
				h.Close()
			}
		})
	}
}
