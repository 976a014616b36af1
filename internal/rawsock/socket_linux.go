package rawsock

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls below are for nonblocking sockets only. They bypass the scheduler,
// which would otherwise take a large copy for a blocked thread and start
// another in its place. The race detector cannot see into them, so under it
// they take the ordinary way.

// HaveSocketCalls reports whether Read, Vector and PollSet work here.
const HaveSocketCalls = true

const maxVector = 1024 // IOV_MAX

// Read is read(2). p must not be empty.
func Read(fd uintptr, p []byte) (int, error) {
	if raceDetector {
		return unix.Read(int(fd), p)
	}
	return result(unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0))
}

// A Vector holds the arguments of a vectored read or write between calls.
type Vector struct{ iov []unix.Iovec }

// Read is readv(2) for some or all of the pieces, none of them empty.
func (v *Vector) Read(fd uintptr, pieces [][]byte) (int, error) {
	pieces = pieces[:min(len(pieces), maxVector)]
	if raceDetector {
		return unix.Readv(int(fd), pieces)
	}
	return v.call(unix.SYS_RECVMSG, fd, pieces, 0)
}

// Write is writev(2) for some or all of the pieces, none of them empty.
func (v *Vector) Write(fd uintptr, pieces [][]byte) (int, error) {
	pieces = pieces[:min(len(pieces), maxVector)]
	if raceDetector {
		return unix.Writev(int(fd), pieces)
	}
	if len(pieces) == 1 { // the kernel has less to unpack
		p := pieces[0]
		return result(unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_NOSIGNAL, 0, 0))
	}
	return v.call(unix.SYS_SENDMSG, fd, pieces, unix.MSG_NOSIGNAL)
}

func (v *Vector) call(trap, fd uintptr, pieces [][]byte, flags uintptr) (int, error) {
	v.iov = v.iov[:0]
	for i, p := range pieces {
		v.iov = append(v.iov, unix.Iovec{Base: &p[0]})
		v.iov[i].SetLen(len(p))
	}
	defer clear(v.iov)
	message := unix.Msghdr{Iov: &v.iov[0]}
	message.SetIovlen(len(v.iov))
	return result(unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(&message)), flags))
}

// MaxPolled is the most sockets in a PollSet.
const MaxPolled = 8

// A PollSet asks about several sockets at once.
type PollSet struct {
	fds [MaxPolled]unix.PollFd
	n   int
}

// Add asks whether fd can be read, and if writing is set, written.
func (s *PollSet) Add(fd uintptr, writing bool) {
	s.fds[s.n] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	if writing {
		s.fds[s.n].Events |= unix.POLLOUT
	}
	s.n++
}

// Ask reports whether any can, without waiting.
func (s *PollSet) Ask() bool {
	var now unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&s.fds)), uintptr(s.n), uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno == 0 && n > 0
}

// Answer returns what Ask learnt of the i-th socket. One that has failed counts
// as readable.
func (s *PollSet) Answer(i int) (readable, writable bool) {
	return s.fds[i].Revents&^unix.POLLOUT != 0, s.fds[i].Revents&unix.POLLOUT != 0
}

// Yield offers the core to another thread.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
