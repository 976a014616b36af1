// Package sharedmem lets two processes that share a Unix socket share memory.
//
// One makes a [Region] and passes its file with [Send]; the other takes it with
// [Receive] and maps it with [Open]. The memory has no name, so it ends with the
// last process that has it, and the size of /dev/shm does not limit it. A page
// counts against the memory limit of the process that first touches it.
//
// The other process can change any byte at any time: copy a value before
// checking it. On systems other than Linux, nothing here can be made or opened.
package sharedmem

import (
	"net"
	"os"
	"sync/atomic"

	"github.com/rankmesh/rankmesh/internal/unsafeslice"
)

// A Region is mapped memory whose size nobody can change, so that using it
// cannot raise SIGBUS. It starts as zeros, and only touched pages take memory.
type Region struct {
	file *os.File
	data []byte
}

// Bytes returns the memory, which is aligned to a page.
func (r *Region) Bytes() []byte { return r.data }

// File returns what to pass to the other process. The region owns it, but stays
// mapped if it is closed earlier.
func (r *Region) File() *os.File { return r.file }

// Word returns the 8 bytes at an offset that is a multiple of 8.
func Word(memory []byte, offset int) *atomic.Uint64 {
	return &unsafeslice.As[atomic.Uint64](memory[offset : offset+8])[0]
}

// A Doorbell wakes a process that has stopped polling shared memory. It is one
// end of a Unix stream socket, so waiting takes no thread, and ends when the
// other process does.
//
// To lose no wake-up, a waiter sets a flag in the shared memory, looks for work
// once more, and only then waits. The other side publishes its work, and rings
// if it finds the flag set.
type Doorbell struct {
	conn  *net.UnixConn
	ring  func()
	rings [64]byte
}

// Ring wakes the other end's Wait, now or when it is next called. It never
// blocks, and is safe for concurrent use.
func (d *Doorbell) Ring() { d.ring() }

// Wait blocks until the other end has rung, and may return early. It fails once
// either end is closed. One goroutine at a time may call it.
func (d *Doorbell) Wait() error {
	_, err := d.conn.Read(d.rings[:])
	return err
}

// Close makes Wait fail at both ends.
func (d *Doorbell) Close() error { return d.conn.Close() }

// CloseFiles closes files that were received and are not wanted.
func CloseFiles(files []*os.File) {
	for _, f := range files {
		_ = f.Close() // nothing was written through it
	}
}
