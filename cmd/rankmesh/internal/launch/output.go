package launch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"
)

// maxLine bounds the memory held for one stream; a longer line is broken.
const maxLine = 1 << 20

// A console takes whole lines from many ranks. One lock covers both streams,
// since they are often the same file.
type console struct {
	mu             sync.Mutex
	stdout, stderr io.Writer
}

func (c *console) write(w io.Writer, lines []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, _ = w.Write(lines) // a full disk under the log must not stop the job
}

func (c *console) say(format string, args ...any) {
	c.write(c.stderr, fmt.Appendf(nil, "rankmesh: "+format+"\n", args...))
}

// A lineWriter prefixes one stream's lines and passes them on whole.
type lineWriter struct {
	prefix  string
	emit    func(lines []byte)
	partial []byte
}

func (w *lineWriter) Write(p []byte) (int, error) {
	var out []byte
	for line := range bytes.Lines(p) {
		w.partial = append(w.partial, line...)
		if line[len(line)-1] == '\n' || len(w.partial) >= maxLine {
			out = w.take(out)
		}
	}
	if len(out) > 0 {
		w.emit(out)
	}
	return len(p), nil
}

// flush passes on a last line that lacks its newline.
func (w *lineWriter) flush() {
	if len(w.partial) > 0 {
		w.emit(w.take(nil))
	}
}

func (w *lineWriter) take(out []byte) []byte {
	out = append(append(out, w.prefix...), bytes.TrimSuffix(w.partial, []byte("\n"))...)
	w.partial = w.partial[:0]
	return append(out, '\n')
}

// relay copies a pipe to w until it ends or stopRelay is called, and closes it.
func relay(pipe *os.File, w *lineWriter) {
	defer pipe.Close()
	defer w.flush()
	if _, err := io.Copy(w, pipe); !errors.Is(err, os.ErrDeadlineExceeded) {
		return
	}
	// Something outside the rank's process group may hold the pipe open for
	// ever, so take what it holds now, without waiting.
	raw, err := pipe.SyscallConn()
	if err != nil {
		return
	}
	buf, n := make([]byte, 1<<20), 0 // the most that a pipe holds
	_ = raw.Control(func(fd uintptr) { n, _ = syscall.Read(int(fd), buf) })
	_, _ = w.Write(buf[:max(n, 0)])
}

func stopRelay(pipe *os.File) { _ = pipe.SetReadDeadline(time.Now()) }
