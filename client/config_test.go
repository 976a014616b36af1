package client

import (
	"log/slog"
	"reflect"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace/noop"
)

// A field that was dropped on the way could leave a job without its TLS.
func TestEveryConfigFieldReachesTheRank(t *testing.T) {
	cfg := Config{
		Etcd: []string{"etcd"}, TLS: TLS{CA: "ranks"}, EtcdTLS: TLS{CA: "etcd"}, Debug: true, Hooks: []Hook{nil},
		Logger: slog.Default(), Metrics: prometheus.NewRegistry(), Tracer: noop.Tracer{},
	}
	for field, value := range reflect.ValueOf(&cfg).Elem().Fields() {
		switch {
		case !field.IsExported():
			continue
		case value.Kind() == reflect.String:
			value.SetString(field.Name)
		case value.CanInt():
			value.SetInt(int64(1 + field.Index[0]))
		}
		got := reflect.ValueOf(cfg.server()).FieldByName(field.Name)
		if value.IsZero() || !reflect.DeepEqual(got.Interface(), value.Interface()) {
			t.Errorf("%s: gave %v, and the rank got %v", field.Name, value, got)
		}
	}
}
