package elastic

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/rankmesh/rankmesh/internal/checkpoint"
	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/recorder"
)

// A saver decides when to write checkpoints, and which to trust.
type saver struct {
	dir      *checkpoint.Dir // nil without checkpoints
	state    State
	log      *slog.Logger
	record   func(kind recorder.Kind, steps int64, start time.Time, err error)
	every    int64
	interval time.Duration
	// writer is set on the first rank of those that share a directory.
	writer bool
	last   time.Time
}

func newSaver(o options, s State, log *slog.Logger) (saver, error) {
	v := saver{state: s, log: log, every: o.every, interval: o.interval, last: time.Now()}
	if o.dir == "" {
		return v, nil
	}
	var err error
	if v.dir, err = checkpoint.Open(o.dir); err != nil {
		return v, fault.Invalid("cannot keep checkpoints in %q (%v): set RANKMESH_CHECKPOINT_DIR to a writable directory", o.dir, err)
	}
	return v, nil
}

func (s *saver) directory() uint64 {
	if s.dir == nil {
		return 0
	}
	return s.dir.ID()
}

// saveIfDue only logs a failure: a full disk is no reason to stop a job whose
// ranks all hold its state.
func (s *saver) saveIfDue(step int64) {
	if s.writer && (s.every > 0 && step%s.every == 0 || s.interval > 0 && time.Since(s.last) >= s.interval) {
		if err := s.save(step); err != nil {
			s.log.Error("the job goes on without this checkpoint", "error", err)
		}
	}
}

func (s *saver) save(step int64) error {
	if s.dir == nil {
		return nil
	}
	defer func() { s.last = time.Now() }()
	start := time.Now()
	err := s.dir.Write(step, s.state.Save)
	if s.record(recorder.Checkpoint, step, start, err); err != nil {
		return fmt.Errorf("rankmesh: %w", err)
	}
	return nil
}

// newest returns the step of the newest sound checkpoint.
func (s *saver) newest() (int64, error) {
	if s.dir == nil {
		return commit.NoCheckpoint, nil
	}
	steps, err := s.dir.Steps()
	if err != nil {
		return 0, fmt.Errorf("rankmesh: looking for checkpoints: %w", err)
	}
	if len(steps) == 0 {
		return commit.NoCheckpoint, nil
	}
	for _, step := range steps {
		err := s.dir.Read(step, nil)
		if err == nil {
			return step, nil
		}
		if errors.Is(err, checkpoint.ErrNewer) {
			return 0, fmt.Errorf("rankmesh: %w", err)
		}
		s.log.Warn("skipping a damaged checkpoint", "error", err)
	}
	return commit.DamagedCheckpoints, nil
}

func (s *saver) restore(step int64) error {
	start := time.Now()
	err := s.dir.Read(step, func(r io.Reader) error { return load(s.state, r) })
	if s.record(recorder.Restore, step, start, err); err != nil {
		return fmt.Errorf("rankmesh: %w", err)
	}
	s.log.Info("resumed from a checkpoint", "file", s.dir.Path(step), "steps", step)
	return nil
}

func load(s State, r io.Reader) error {
	if err := s.Load(r); err != nil {
		return fmt.Errorf("%w: %w", commit.ErrLoading, err)
	}
	return nil
}
