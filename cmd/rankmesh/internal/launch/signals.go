package launch

import (
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

// catchSignals returns the signals that the ranks should hear of.
func catchSignals() (signals <-chan os.Signal, release func()) {
	c := make(chan os.Signal, 16)
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT)
	if !signal.Ignored(syscall.SIGHUP) { // nohup
		signal.Notify(c, syscall.SIGHUP)
	}
	released := make(chan struct{})
	if parent := os.Getppid(); isGoRun(parent) {
		go followParent(parent, c, released)
	}
	return c, func() {
		signal.Stop(c)
		close(released)
	}
}

// isGoRun reports whether the parent process is the go command.
func isGoRun(parent int) bool {
	if name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", parent)); err == nil {
		return string(name) == "go\n"
	}
	self, _ := os.Executable()
	return strings.Contains(self, "go-build")
}

// followParent turns the parent's end into SIGTERM. `go run` dies of a signal
// without passing it on, although whoever sent it meant this process.
func followParent(parent int, signals chan<- os.Signal, released <-chan struct{}) {
	for os.Getppid() == parent {
		select {
		case <-released:
			return
		case <-time.After(200 * time.Millisecond):
		}
	}
	select {
	case signals <- syscall.SIGTERM:
	case <-released:
	}
}
