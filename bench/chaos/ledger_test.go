//go:build linux

package main

import (
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func TestLedgerCatchesEachViolation(t *testing.T) {
	step := func(epoch, step int64, history uint64) testbed.Event {
		return testbed.Event{Epoch: epoch, Step: step, History: history}
	}
	for name, c := range map[string]struct {
		processes [][]testbed.Event
		ok        bool
	}{
		"a newcomer":      {[][]testbed.Event{{step(1, 1, 7), step(2, 2, 8)}, {step(2, 2, 8)}}, true},
		"a doubled step":  {[][]testbed.Event{{step(1, 1, 7), step(2, 1, 7)}}, false},
		"a skipped step":  {[][]testbed.Event{{step(1, 1, 7), step(1, 3, 9)}, {step(1, 2, 8)}}, false},
		"a lost step":     {[][]testbed.Event{{step(1, 1, 7), step(2, 3, 9)}}, false},
		"a step run anew": {[][]testbed.Event{{step(1, 1, 7)}, {step(2, 1, 6)}}, false},
	} {
		l, ok := newLedger(), true
		for _, events := range c.processes {
			var last testbed.Event
			for _, e := range events {
				ok, last = l.record(last, e) == nil && ok, e
			}
		}
		if ok = ok && l.complete() == nil; ok != c.ok {
			t.Errorf("%s: accepted is %v", name, ok)
		}
	}
}

func TestShareLeavesOutStalls(t *testing.T) {
	l, start := newLedger(), time.Unix(0, 0)
	var last testbed.Event
	for i, second := range []int64{1, 2, 3, 9, 10} {
		e := testbed.Event{Epoch: 1, Size: 2, Step: int64(i + 1), At: time.Unix(second, 0)}
		if err := l.record(last, e); err != nil {
			t.Fatal(err)
		}
		last = e
	}
	if got := l.share(start, last.At); got != 0.5 {
		t.Errorf("share is %v, want 0.5", got)
	}
}
