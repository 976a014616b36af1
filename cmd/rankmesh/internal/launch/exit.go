package launch

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// An exit is how a rank's first process ended.
type exit struct {
	rank   int
	at     time.Time
	status int // as a shell gives it
	how    string
	asked  bool   // the launcher had asked it to stop
	lost   string // the rank whose failure it had noticed, if any
}

// describeExit is told whether the kernel has killed some process for lack of memory
// since this one started.
func describeExit(state *os.ProcessState, outOfMemory bool) (status int, how string) {
	wait, _ := state.Sys().(syscall.WaitStatus)
	status, how = wait.ExitStatus(), fmt.Sprint("exited with status ", wait.ExitStatus())
	if wait.Signaled() {
		status, how = 128+int(wait.Signal()), "was killed by "+unix.SignalName(wait.Signal())
	}
	// A shell passes on the signal that killed its child as a status.
	switch sig := syscall.Signal(status - 128); {
	case sig == syscall.SIGKILL && outOfMemory:
		how += " (probably out of memory: the kernel has killed a process for that)"
	case sig == syscall.SIGXCPU:
		how += " (out of CPU time: raise `ulimit -t`)"
	case sig == syscall.SIGXFSZ:
		how += " (a file is too large: raise `ulimit -f`)"
	}
	return status, how
}

func (e *exit) String() string {
	if e.lost != "" && e.status != 0 {
		return fmt.Sprintf("%s %s after it lost %s", rankName(e.rank), e.how, e.lost)
	}
	return rankName(e.rank) + " " + e.how
}

// failed reports whether the rank failed other than by the launcher's signals.
func (e *exit) failed() bool {
	signalled := e.status == 128+int(syscall.SIGTERM) || e.status == 128+int(syscall.SIGKILL)
	return e.status != 0 && (!e.asked || !signalled)
}

// firstCause traces the exit that ended the job back to the failure behind it.
// exits has the ranks' exits in the order in which they were handled, which is
// not always that in which they happened.
func firstCause(last *exit, exits []*exit) *exit {
	cause, later := last, false
	latest := map[string]*exit{}
	for _, e := range exits {
		if later && e.failed() && e.at.Before(cause.at) {
			cause = e
		}
		later = later || e == last
		latest[rankName(e.rank)] = e
	}
	// The two ends of a broken link blame each other, so each rank counts once.
	for {
		delete(latest, rankName(cause.rank))
		culprit := latest[cause.lost]
		if culprit == nil || !culprit.failed() {
			return cause
		}
		cause = culprit
	}
}
