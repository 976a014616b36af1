package metrics

import (
	"maps"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/types/known/durationpb"

	rankmeshv1 "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

func gauges(t *testing.T, s *rankmeshv1.GetStatusResponse) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(State(func() *rankmeshv1.GetStatusResponse { return s }))
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]float64{}
	for _, f := range families {
		if v := f.GetMetric()[0].GetGauge().GetValue(); v > 0 {
			values[f.GetName()] = v
		}
	}
	return values
}

func TestGaugesForAlerts(t *testing.T) {
	s := &rankmeshv1.GetStatusResponse{
		Calls: []*rankmeshv1.CallView{{Collective: "recv", Elapsed: durationpb.New(time.Hour)}},
		Progress: &rankmeshv1.ProgressView{
			Steps: new(int64(12)), CheckpointSteps: new(int64(10)), CheckpointAge: durationpb.New(time.Minute),
			Finished: true, Lateness: new(0.5), Pause: durationpb.New(2 * time.Second),
		},
	}
	want := map[string]float64{
		"rankmesh_committed_step": 12, "rankmesh_checkpoint_step": 10, "rankmesh_checkpoint_age_seconds": 60,
		"rankmesh_finished": 1, "rankmesh_lateness_ratio": 0.5, "rankmesh_oldest_call_seconds": 2,
	}
	if got := gauges(t, s); !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	s.Calls = append(s.Calls, &rankmeshv1.CallView{Sequence: 1, Elapsed: durationpb.New(5 * time.Second)})
	if got := gauges(t, s)["rankmesh_oldest_call_seconds"]; got != 5 {
		t.Errorf("with a collective of 5 s, the oldest call is %v s old", got)
	}
}
