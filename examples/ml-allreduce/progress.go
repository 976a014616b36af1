package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

// progress shows how training goes: as one line that is redrawn on a terminal,
// and anywhere else as a line per second, per tenth of the run and per epoch.
type progress struct {
	out      io.Writer
	terminal bool
	steps    int64
	shown    time.Time
	last     record // the last one shown
}

func newProgress(out io.Writer, steps int64) *progress {
	file, ok := out.(*os.File)
	return &progress{out: out, steps: steps, terminal: ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"}
}

func (p *progress) show(r record) {
	interval := time.Second
	if p.terminal {
		interval /= 10
	}
	elapsed, milestone := time.Since(p.shown), r.Step%max(p.steps/10, 1) == 0 || r.Step == p.steps
	if elapsed < interval && !milestone && r.Epoch == p.last.Epoch {
		return
	}
	line := fmt.Sprintf("step=%d loss=%.4f ranks=%d epoch=%d", r.Step, r.Loss, r.Ranks, r.Epoch)
	if p.terminal {
		if r.Epoch != p.last.Epoch {
			p.end() // so that each change of membership stays on the screen
		}
		const width = 20
		done := float64(r.Step) / float64(p.steps)
		bar := strings.Repeat("█", int(done*width)) + strings.Repeat("░", width-int(done*width))
		fmt.Fprintf(p.out, "\r%s %3.0f%% %s\x1b[K", bar, 100*done, line)
	} else {
		fmt.Fprintln(p.out, line)
	}
	p.shown, p.last = time.Now(), r
}

// end leaves the line that is being redrawn.
func (p *progress) end() {
	if p.terminal && p.last.Step > 0 {
		fmt.Fprintln(p.out)
	}
}
