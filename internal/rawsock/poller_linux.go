package rawsock

import (
	"cmp"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Poller tells when its sockets are ready, but only those that are armed. Go's
// own poller would wake a thread for every packet, even while a goroutine polls.
// The zero value is ready to use.
type Poller struct {
	mu      sync.Mutex
	epoll   *os.File // made on first use; Go's poller watches it
	fd      int
	sockets map[int32]*Socket
	closed  bool
	stopped sync.WaitGroup
}

// Dup returns a second descriptor for a connection, which the caller should
// close once it has done with blocking calls.
func (p *Poller) Dup(conn net.Conn) (*Socket, error) {
	withFD, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the connection is not a socket")
	}
	raw, err := withFD.SyscallConn()
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.start(); err != nil {
		return nil, err
	}
	s := &Socket{poller: p}
	closed := raw.Control(func(fd uintptr) { s.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := cmp.Or(closed, os.NewSyscallError("fcntl", err)); err != nil {
		return nil, err
	}
	p.sockets[int32(s.fd)] = s
	return s, nil
}

// start makes the epoll set if there is none. mu is held.
func (p *Poller) start() error {
	if p.closed {
		return net.ErrClosed
	} else if p.epoll != nil {
		return nil
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(fd, true) // os.NewFile then waits for it without a thread
	epoll := os.NewFile(uintptr(fd), "epoll")
	raw, rawErr := epoll.SyscallConn()
	if err := cmp.Or(err, rawErr); err != nil {
		return errors.Join(err, epoll.Close())
	}
	p.epoll, p.fd, p.sockets = epoll, fd, map[int32]*Socket{}
	p.stopped.Go(func() { _ = raw.Read(p.dispatch) }) // until Close
	return nil
}

// dispatch wakes the sockets that are ready, and asks to be called again.
func (p *Poller) dispatch(fd uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for n := len(events); n == len(events); {
		n = readyEvents(fd, events[:])
		for _, e := range events[:n] {
			p.mu.Lock()
			s := p.sockets[e.Fd]
			p.mu.Unlock()
			if s != nil && s.armed.Swap(0) != 0 {
				(*s.wake.Load())()
			}
		}
	}
	return false
}

func (p *Poller) arm(s *Socket, events uint32) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return net.ErrClosed
	}
	op := unix.EPOLL_CTL_MOD
	if !s.added {
		op, s.added = unix.EPOLL_CTL_ADD, true
	}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, op, s.fd, &unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: int32(s.fd)}))
}

func (p *Poller) forget(s *Socket) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.sockets, int32(s.fd))
}

// Close ends all waking. It leaves the sockets open.
func (p *Poller) Close() {
	p.mu.Lock()
	epoll := p.epoll
	p.closed, p.epoll = true, nil
	p.mu.Unlock()
	if epoll != nil {
		_ = epoll.Close() // nothing was written to it
	}
	p.stopped.Wait()
}
