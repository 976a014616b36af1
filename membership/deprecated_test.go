package membership_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rankmesh/rankmesh/membership"
)

func TestDeprecatedSession(t *testing.T) {
	ctx := t.Context()
	cfg := membership.Config{
		Job: "old", Size: 1, Token: "once", Memory: membership.NewMemory(),
		Self:  membership.Member{Name: "only", Addr: "127.0.0.1:1", Incarnation: 1},
		Probe: func(context.Context, membership.Member) membership.Presence { return membership.Gone },
	}
	join := func() (*membership.Session, *membership.Epoch, error) {
		s, err := membership.Open(ctx, cfg)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = s.Close() })
		e, err := s.Join(ctx)
		return s, e, err
	}
	s, e, err := join()
	if err != nil || e.Number != 1 || e.Members[0] != cfg.Self {
		t.Fatalf("Join gave %+v and %v", e, err)
	}
	progress := membership.Progress{HasState: true, Applied: 3}
	e, err = s.Reform(ctx, membership.Report{Progress: progress})
	if err != nil || e.Number != 2 || e.Verdict != (membership.Verdict{Applied: 3, Holders: 1, HasState: true}) {
		t.Fatalf("Reform gave %+v and %v", e, err)
	}
	if err := s.Finish(ctx, progress); err != nil {
		t.Fatal(err)
	}
	if snapshot, err := membership.Describe(ctx, cfg); err != nil || !snapshot.Finished {
		t.Errorf("Describe gave %+v and %v", snapshot, err)
	}
	cfg.Self.Incarnation++
	if _, _, err := join(); !errors.Is(err, membership.ErrFinished) {
		t.Errorf("a later process got %v", err)
	}
}
