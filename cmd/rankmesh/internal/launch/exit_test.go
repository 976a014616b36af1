package launch

import (
	"os/exec"
	"strings"
	"testing"
	"time"
)

func TestOnlySIGKILLCanMeanOutOfMemory(t *testing.T) {
	for script, killed := range map[string]bool{"kill -9 $$": true, "exit 137": true, "kill $$": false, "exit 1": false} {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
		_ = cmd.Run() // it is meant to fail
		for _, kernelKilled := range []bool{true, false} {
			if _, how := describeExit(cmd.ProcessState, kernelKilled); strings.Contains(how, "out of memory") != (killed && kernelKilled) {
				t.Errorf("%q, with a kill by the kernel %v: %s", script, kernelKilled, how)
			}
		}
	}
}

func TestFirstCause(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	// Rank 0's exit ends the job. The exits are in the order of their handling.
	for name, c := range map[string]struct {
		exits []*exit
		want  int
	}{
		"a chain":             {[]*exit{{rank: 0, status: 1, lost: "rank-1"}, {rank: 1, status: 1, lost: "rank-2"}, {rank: 2, status: 7}}, 2},
		"mutual blame":        {[]*exit{{rank: 0, status: 1, lost: "rank-1"}, {rank: 1, status: 1, lost: "rank-0"}}, 1},
		"handled late":        {[]*exit{{rank: 0, status: 1, at: at(2)}, {rank: 1, status: 7, at: at(1)}}, 1},
		"survived before":     {[]*exit{{rank: 1, status: 7, at: at(1)}, {rank: 0, status: 1, at: at(2)}}, 0},
		"frozen, then killed": {[]*exit{{rank: 0, status: 1, lost: "rank-1"}, {rank: 1, status: 137, asked: true}}, 0},
	} {
		last := c.exits[0]
		if last.rank != 0 {
			last = c.exits[1]
		}
		if got := firstCause(last, c.exits); got.rank != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
