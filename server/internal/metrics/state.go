package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	rankmeshv1 "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

// State is a collector that reads a rank's status when it is scraped, so that
// its metrics cost calls nothing.
type State func() *rankmeshv1.GetStatusResponse

var (
	epoch      = desc("epoch", "The number of the rank's epoch; 0 until it has joined.")
	rank       = desc("rank", "The rank's number in the world; -1 until it has joined.")
	worldSize  = desc("world_size", "Ranks in the epoch.")
	epochs     = desc("epochs_total", "Epochs that this process has entered.")
	failures   = desc("failures_total", "Epochs that have failed for this process.")
	oldestCall = desc("oldest_call_seconds", "Age of the oldest call in progress, or 0.")
	peerWait   = desc("peer_wait_seconds_total", "Time that calls have waited for a peer in this epoch.", "peer")
	peerBytes  = desc("peer_bytes_total", "Bytes on the link to a peer in this epoch.", "peer", "direction")
	roundTrip  = desc("peer_round_trip_seconds", "The latest round trip of a heartbeat to a peer.", "peer")

	committedStep      = desc("committed_step", "Steps that the rank has committed.")
	checkpointStep     = desc("checkpoint_step", "Steps in the latest checkpoint that this rank wrote or resumed from.")
	checkpointAge      = desc("checkpoint_age_seconds", "Time since this rank wrote a checkpoint or resumed from one.")
	checkpointFailures = desc("checkpoint_failures_total", "Checkpoints that this rank could not write.")
	finished           = desc("finished", "1 once this rank knows that the run is complete, else 0.")
	computing          = desc("compute_seconds_total", "Time that the rank has spent outside calls.")
	lateness           = desc("lateness_ratio", "Share of the last 30 s for which this rank computed while its median peer did not.")
)

func desc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("rankmesh_"+name, help, labels, nil)
}

func (State) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{
		epoch, rank, worldSize, epochs, failures, oldestCall, peerWait, peerBytes, roundTrip,
		committedStep, checkpointStep, checkpointAge, checkpointFailures, finished, computing, lateness,
	} {
		out <- d
	}
}

func (read State) Collect(out chan<- prometheus.Metric) {
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	emit := func(d *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
		m, err := prometheus.NewConstMetric(d, kind, value, labels...)
		if err != nil {
			m = prometheus.NewInvalidMetric(d, err)
		}
		out <- m
	}
	s := read()
	number, oldest := -1.0, 0.0
	if s.Rank != nil {
		number = float64(s.GetRank())
	}
	for _, call := range s.GetCalls() {
		age := call.GetElapsed().AsDuration()
		if call.GetSequence() == 0 { // a receive may listen for hours beside the rank's work
			age = min(age, s.GetProgress().GetPause().AsDuration())
		}
		oldest = max(oldest, age.Seconds())
	}
	emit(epoch, gauge, float64(s.GetEpoch()))
	emit(rank, gauge, number)
	emit(worldSize, gauge, float64(s.GetSize()))
	emit(epochs, counter, float64(s.GetEpochs()))
	emit(failures, counter, float64(s.GetFailures()))
	emit(oldestCall, gauge, oldest)
	p, done := s.GetProgress(), 0.0
	if p.GetFinished() {
		done = 1
	}
	emit(finished, gauge, done)
	emit(computing, counter, p.GetComputing().AsDuration().Seconds())
	emit(checkpointFailures, counter, float64(p.GetCheckpointFailures()))
	if p.Lateness != nil {
		emit(lateness, gauge, p.GetLateness())
	}
	if p.Steps != nil {
		emit(committedStep, gauge, float64(p.GetSteps()))
	}
	if p.CheckpointSteps != nil {
		emit(checkpointStep, gauge, float64(p.GetCheckpointSteps()))
		emit(checkpointAge, gauge, p.GetCheckpointAge().AsDuration().Seconds())
	}
	for _, l := range s.GetLinks() {
		emit(peerWait, counter, l.GetWaited().AsDuration().Seconds(), l.GetName())
		emit(peerBytes, counter, float64(l.GetSentBytes()), l.GetName(), "send")
		emit(peerBytes, counter, float64(l.GetReceivedBytes()), l.GetName(), "recv")
		if l.GetRoundTrip() != nil {
			emit(roundTrip, gauge, l.GetRoundTrip().AsDuration().Seconds(), l.GetName())
		}
	}
}
