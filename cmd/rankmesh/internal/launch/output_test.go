package launch

import (
	"strings"
	"testing"
)

func TestLinesAreWholeAndBounded(t *testing.T) {
	long := strings.Repeat("x", maxLine)
	for _, c := range []struct{ writes, want []string }{
		{[]string{"a", "b\nc\r\n\nd"}, []string{"> ab\n> c\r\n> \n", "> d\n"}},
		{[]string{long, "y\n"}, []string{"> " + long + "\n", "> y\n"}},
	} {
		var got []string
		w := lineWriter{prefix: "> ", emit: func(lines []byte) { got = append(got, string(lines)) }}
		for _, text := range c.writes {
			_, _ = w.Write([]byte(text))
		}
		w.flush()
		if strings.Join(got, "|") != strings.Join(c.want, "|") {
			t.Errorf("got %.40q, want %.40q", got, c.want)
		}
	}
}
