package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// A record describes one step.
type record struct {
	Step, Epoch, Ranks int64
	Loss               float32 // a running mean
}

// A curve is the history of a run. It is part of the committed state, so even a
// rank that joined late can draw all of it.
type curve []record

// add keeps about 500 records of a run, and the first of each epoch.
func (c curve) add(r record, steps int64) curve {
	if len(c) == 0 || c[len(c)-1].differs(r) || r.Step-c[len(c)-1].Step > steps/500 || r.Step == steps {
		return append(c, r)
	}
	return c
}

func (r record) differs(next record) bool { return r.Epoch != next.Epoch || r.Ranks != next.Ranks }

// svg draws the loss on a logarithmic scale, and marks each change of membership.
func (c curve) svg() []byte {
	const left, right, top, bottom = 70, 860, 90, 420
	var logs []float64
	for _, r := range c {
		logs = append(logs, math.Log10(max(float64(r.Loss), 1e-6)))
	}
	low, high, steps := slices.Min(logs)-0.1, slices.Max(logs)+0.1, float64(c[len(c)-1].Step)
	x := func(step float64) float64 { return left + (right-left)*step/steps }
	y := func(log float64) float64 { return bottom - (bottom-top)*(log-low)/(high-low) }

	var b strings.Builder
	line := func(x1, y1, x2, y2 float64, style string) {
		fmt.Fprintf(&b, `<line x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f" %s/>`+"\n", x1, y1, x2, y2, style)
	}
	text := func(x, y float64, style, format string, args ...any) {
		fmt.Fprintf(&b, `<text x="%.1f" y="%.1f" %s>%s</text>`+"\n", x, y, style, fmt.Sprintf(format, args...))
	}
	b.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" width="900" height="480" font-family="sans-serif" font-size="13" fill="#333">` +
		`<rect width="900" height="480" fill="white"/>` + "\n")
	text(left, 28, `font-size="17"`, "Training loss, with the number of ranks after each change of membership")
	text((left+right)/2, bottom+45, `text-anchor="middle"`, "step")
	for power := math.Floor(low); power < high; power++ {
		for _, digit := range []float64{1, 2, 5} {
			if log := power + math.Log10(digit); log >= low && log <= high {
				line(left, y(log), right, y(log), `stroke="#e5e5e5"`)
				text(left-8, y(log)+4, `text-anchor="end"`, "%.3g", math.Pow(10, log))
			}
		}
	}
	line(left, bottom, right, bottom, `stroke="#333"`)
	for step := 0.0; step <= steps; step += math.Ceil(steps / 5) {
		line(x(step), bottom, x(step), bottom+5, `stroke="#333"`)
		text(x(step), bottom+21, `text-anchor="middle"`, "%.0f", step)
	}

	var points []string
	marks := 0
	for i, r := range c {
		at := x(float64(r.Step))
		points = append(points, fmt.Sprintf("%.1f,%.1f", at, y(logs[i])))
		if i > 0 && !c[i-1].differs(r) {
			continue
		}
		colour := "#666"
		if i > 0 && r.Ranks < c[i-1].Ranks {
			colour = "#c2410c"
		} else if i > 0 && r.Ranks > c[i-1].Ranks {
			colour = "#047857"
		}
		height := float64(top - 15*(marks%3)) // staggered, for changes that come close together
		line(at, height, at, bottom, `stroke="`+colour+`" stroke-dasharray="4 3"`)
		text(at, height-4, `text-anchor="middle" font-weight="bold" fill="`+colour+`"`, "%d", r.Ranks)
		marks++
	}
	fmt.Fprintf(&b, `<polyline points="%s" fill="none" stroke="#1d4ed8" stroke-width="1.8"/>`+"\n</svg>\n", strings.Join(points, " "))
	return []byte(b.String())
}
