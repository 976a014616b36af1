package recorder

import "time"

// A Note is what a program's training loop tells its rank's recorder, as soon as
// the thing has ended. Its Kind is Step, Checkpoint, Restore or Copy.
type Note struct {
	Kind Kind
	// Steps is the count of steps in the state afterwards. A Copy has none.
	Steps   int64
	Elapsed time.Duration
	Failed  bool
}

// Progress is how far a rank's program has come.
type Progress struct {
	// Steps is the count of committed steps. It is valid if Stepping is set.
	Steps    int64
	Stepping bool
	// CheckpointSteps and CheckpointAge describe the latest checkpoint that this
	// rank wrote or read. They are valid if Checkpointed is set.
	CheckpointSteps    int64
	CheckpointAge      time.Duration
	Checkpointed       bool
	CheckpointFailures uint64
	Finished           bool
	// Computing is all the time that the rank has spent outside calls.
	Computing time.Duration
	// Pause is the time since a call last began or ended.
	Pause time.Duration
}

type progress struct {
	Progress
	checkpointAt time.Duration
}

func (p *progress) update(e *Event, now time.Duration) {
	switch {
	case e.Failed && e.Kind == Checkpoint:
		p.CheckpointFailures++
	case e.Failed:
	case e.Kind == Finish:
		p.Finished = true
	case e.Kind == Step || e.Kind == Restore:
		p.Steps, p.Stepping = e.Number, true
	}
	if !e.Failed && (e.Kind == Checkpoint || e.Kind == Restore) {
		p.CheckpointSteps, p.checkpointAt, p.Checkpointed = e.Number, now, true
	}
}

// Progress returns the state of the program now.
func (r *Recorder) Progress() Progress {
	now := time.Since(r.origin)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advance(now)
	p := r.status.Progress
	p.CheckpointAge, p.Computing = max(now-r.status.checkpointAt, 0), r.totals.At-r.totals.InCalls
	p.Pause = r.totals.At - r.lastChange
	return p
}
