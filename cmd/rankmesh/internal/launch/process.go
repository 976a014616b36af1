package launch

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// linger is how long a rank's children may outlive it, to flush its output.
const linger = 200 * time.Millisecond

// A process is one start of a rank: a process group and its output.
type process struct {
	rank    int
	cmd     *exec.Cmd
	started time.Time
	pipes   []*os.File
	relayed chan struct{} // closed once all output has been passed on
	// stopping is closed once the launcher has asked it to stop; how it then
	// exits says nothing about the job.
	stopping chan struct{}
}

func startProcess(job *Job, rank int, env []string, out *console) (*process, error) {
	cmd := exec.Command(job.Command[0], job.Command[1:]...)
	cmd.Env = env
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if rank == 0 && job.Stdin != nil {
		cmd.Stdin = job.Stdin
	}
	p := &process{rank: rank, cmd: cmd, started: time.Now(), relayed: make(chan struct{}), stopping: make(chan struct{})}
	prefix := fmt.Sprintf("[%d] ", rank)
	if job.NoPrefix {
		prefix = ""
	}
	var relays sync.WaitGroup
	for _, stream := range []struct {
		from *io.Writer
		to   io.Writer
	}{{&cmd.Stdout, out.stdout}, {&cmd.Stderr, out.stderr}} {
		r, w, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		defer w.Close() // the child has its own copy; without one, this ends the relay
		*stream.from = w
		p.pipes = append(p.pipes, r)
		relays.Go(func() {
			relay(r, &lineWriter{prefix: prefix, emit: func(lines []byte) { out.write(stream.to, lines) }})
		})
	}
	go func() {
		relays.Wait()
		close(p.relayed)
	}()
	return p, cmd.Start()
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) signal(sig syscall.Signal) { signalGroup(p.pid(), sig) }

// signalGroup ignores errors: the group may have ended by itself.
func signalGroup(group int, sig syscall.Signal) { _ = syscall.Kill(-group, sig) }

// stop asks the process to stop, and starts its grace period.
func (p *process) stop(sig syscall.Signal) {
	if !p.isStopping() {
		close(p.stopping)
	}
	p.signal(sig)
	p.signal(syscall.SIGCONT) // a stopped process handles no signal
}

func (p *process) isStopping() bool {
	select {
	case <-p.stopping:
		return true
	default:
		return false
	}
}

// wait returns once the whole group has ended and its output is out. The group
// is killed if it is still there grace after the call of stop, or when killNow is closed.
func (p *process) wait(grace time.Duration, killNow <-chan struct{}) {
	ended, overdue := make(chan struct{}), make(chan struct{})
	defer close(ended)
	go func() {
		select {
		case <-ended:
			return
		case <-p.stopping:
		}
		select {
		case <-ended:
			return
		case <-time.After(grace):
		case <-killNow:
		}
		p.signal(syscall.SIGKILL)
		close(overdue)
	}()

	_ = p.cmd.Wait() // the outcome is in ProcessState
	// SIGTERM ends a wrapper such as `go run` at once, while the program under
	// it still has its grace period.
	lingered := time.After(linger)
	if p.isStopping() {
		lingered = nil
	}
	select {
	case <-p.relayed:
	case <-lingered:
	case <-overdue:
	}
	p.signal(syscall.SIGKILL)
	for _, pipe := range p.pipes {
		stopRelay(pipe)
	}
	<-p.relayed
}

// outcome says how the process ended. Its Status is 0 if that was well.
func (p *process) outcome() *Error {
	status, _ := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return &Error{
			Reason: fmt.Sprintf("%s was killed by %s", rankName(p.rank), unix.SignalName(status.Signal())),
			Status: 128 + int(status.Signal()),
		}
	}
	return &Error{
		Reason: fmt.Sprintf("%s exited with status %d", rankName(p.rank), status.ExitStatus()),
		Status: status.ExitStatus(),
	}
}
