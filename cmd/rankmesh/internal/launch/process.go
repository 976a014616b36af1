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
	// dismissed is closed once the launcher has asked it to stop; how it then
	// exits says nothing about the job.
	dismissed chan struct{}
}

func startProcess(job *Job, rank int, env []string, out *console) (*process, error) {
	cmd := exec.Command(job.Command[0], job.Command[1:]...)
	cmd.Env = env
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if rank == 0 && job.Stdin != nil {
		cmd.Stdin = job.Stdin
	}
	p := &process{rank: rank, cmd: cmd, started: time.Now(), relayed: make(chan struct{}), dismissed: make(chan struct{})}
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

// dismiss asks the process to stop, and starts its grace period.
func (p *process) dismiss(sig syscall.Signal) {
	if !p.isDismissed() {
		close(p.dismissed)
	}
	p.signal(sig)
	p.signal(syscall.SIGCONT) // a stopped process handles no signal
}

func (p *process) isDismissed() bool {
	select {
	case <-p.dismissed:
		return true
	default:
		return false
	}
}

// wait returns once the whole group has ended and its output is out. The group
// is killed if it is still there grace after its dismissal, or when hurry is closed.
func (p *process) wait(grace time.Duration, hurry <-chan struct{}) {
	ended, overdue := make(chan struct{}), make(chan struct{})
	defer close(ended)
	go func() {
		select {
		case <-ended:
			return
		case <-p.dismissed:
		}
		select {
		case <-ended:
			return
		case <-time.After(grace):
		case <-hurry:
		}
		p.signal(syscall.SIGKILL)
		close(overdue)
	}()

	_ = p.cmd.Wait() // the outcome is in ProcessState
	// SIGTERM ends a wrapper such as `go run` at once, while the program under
	// it still has its grace period.
	patience := time.After(linger)
	if p.isDismissed() {
		patience = nil
	}
	select {
	case <-p.relayed:
	case <-patience:
	case <-overdue:
	}
	p.signal(syscall.SIGKILL)
	for _, pipe := range p.pipes {
		cutShort(pipe)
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
