//go:build linux

// Package testbed runs real processes, a real etcd and throwaway hosts, for
// the end-to-end tests and the measuring commands in bench.
package testbed

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
)

// A Process is a running command and the lines that it has printed.
type Process struct {
	Name  string
	cmd   *exec.Cmd
	stdin io.WriteCloser
	done  chan struct{}

	mu     sync.Mutex
	lines  []string
	cursor int           // the first line that Await has not passed
	grown  chan struct{} // closed, and replaced, when a line comes
}

// Start runs a command with more variables. It dies when this process does.
func Start(name string, env []string, argv ...string) (*Process, error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	p := &Process{Name: name, cmd: cmd, stdin: stdin, done: make(chan struct{}), grown: make(chan struct{})}
	go p.collect(output)
	return p, nil
}

func (p *Process) collect(output io.Reader) {
	lines := bufio.NewScanner(output)
	lines.Buffer(nil, 4<<20)
	for lines.Scan() {
		p.mu.Lock()
		p.lines = append(p.lines, lines.Text())
		close(p.grown)
		p.grown = make(chan struct{})
		p.mu.Unlock()
	}
	_ = p.cmd.Wait() // the outcome is in ProcessState
	close(p.done)
}

func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal signals the process alone, if it is still there.
func (p *Process) Signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

// Kill kills the process and its group, and waits for their end.
func (p *Process) Kill() {
	if !p.Ended() {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL)
		<-p.done
	}
}

// Ended reports whether the process has exited and its output is complete.
func (p *Process) Ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Tell writes lines to the process's standard input, if it still reads.
func (p *Process) Tell(lines ...string) { fmt.Fprintln(p.stdin, strings.Join(lines, "\n")) }

// Wait returns the exit status, which is -1 after death by a signal.
func (p *Process) Wait(ctx context.Context) (int, error) {
	select {
	case <-p.done:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-ctx.Done():
		return 0, p.Errorf("is still running")
	}
}

// Succeed waits for the process to exit with 0.
func (p *Process) Succeed(ctx context.Context) error {
	status, err := p.Wait(ctx)
	if status != 0 {
		return p.Errorf("ended with %v", p.cmd.ProcessState)
	}
	return err
}

// Lines returns standard output and error so far. The caller must not change them.
func (p *Process) Lines() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lines
}

func (p *Process) Output() string { return strings.Join(p.Lines(), "\n") }

// Await returns the submatches of the next line that matches pattern, and passes it.
func (p *Process) Await(ctx context.Context, pattern string) ([]string, error) {
	re := regexp.MustCompile(pattern)
	for {
		ended := p.Ended()
		match, grown := p.scan(re)
		switch {
		case match != nil:
			return match, nil
		case ended:
			return nil, p.Errorf("ended (%v) before it printed %#q", p.cmd.ProcessState, pattern)
		}
		select {
		case <-grown:
		case <-p.done:
		case <-ctx.Done():
			return nil, p.Errorf("did not print %#q in time", pattern)
		}
	}
}

func (p *Process) scan(re *regexp.Regexp) (match []string, grown <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; match == nil && p.cursor < len(p.lines); p.cursor++ {
		match = re.FindStringSubmatch(p.lines[p.cursor])
	}
	return match, p.grown
}

// Errorf returns an error about the process that ends with its last lines.
func (p *Process) Errorf(format string, args ...any) error {
	lines := p.Lines()
	return fmt.Errorf("%s %s; its last lines:\n\t%s",
		p.Name, fmt.Sprintf(format, args...), strings.Join(lines[max(0, len(lines)-15):], "\n\t"))
}
