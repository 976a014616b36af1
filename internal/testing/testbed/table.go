//go:build linux

package testbed

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

// A Table is a Markdown table that also lines up in a terminal. All columns but
// the first are aligned to the right.
type Table struct{ rows [][]string }

func NewTable(headings ...string) *Table { return &Table{[][]string{headings}} }

// Add adds a row, with a cell for each heading.
func (t *Table) Add(cells ...string) { t.rows = append(t.rows, cells) }

func (t *Table) String() string {
	widths := make([]int, len(t.rows[0]))
	for _, row := range t.rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	var b strings.Builder
	for i, row := range t.rows {
		fmt.Fprintf(&b, "| %-*s |", widths[0], row[0])
		for j, cell := range row[1:] {
			fmt.Fprintf(&b, " %*s |", widths[j+1], cell)
		}
		if i == 0 {
			b.WriteString("\n|" + strings.Repeat("-", widths[0]+2) + "|")
			for _, width := range widths[1:] {
				b.WriteString(strings.Repeat("-", width+1) + ":|")
			}
		}
		b.WriteString("\n")
	}
	return b.String()
}

// Milliseconds formats a time for a table.
func Milliseconds(d time.Duration) string { return fmt.Sprintf("%.0f ms", d.Seconds()*1000) }

// Mebibytes formats a size for a table.
func Mebibytes(bytes int) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }
