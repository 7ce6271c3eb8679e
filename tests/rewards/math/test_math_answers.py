"""Which answers the maths reward takes for the gold one."""

import pytest

from gfcr_jax import rewards

# Each line is an answer, a gold answer, and between them whether they are the same.
BOXED = r"""
1,234,567 == 1234567
1 234 == 1234
10080 == 10,\!080
1,000.50 == 1000.5
\$32,348 == \$32,\!348
12,50 != 1250
1,000 != 1
1.000 != 1000
2, 500 != 500
\frac{1,000}{3} == \frac{1000}{3}
-\frac{1}{2} == \frac{-1}{2}
\frac{1}{-2} == -0.5
\tfrac12 == .5
\frac{6}{8} == 3/4
1\frac{4}{5} == 1.8
-1\frac{1}{2} == -1.5
2 1/2 == 2.5
21/2 != 2 1/2
½ == 0.5
0.\overline{3} == \frac13
0.1\overline{6} == 1/6
0.333 != \frac13
0.3333333 != \frac13
1/3 == 0.3333333333333333
3.14159265 != \pi
1.414214 != \sqrt2
2\times10^{-5} == 0.00002
1.5e3 == 1500
10^{-20} != 10^{-21}
10^{-20} != 0
2^{-100} == \frac{1}{2^{100}}
\frac{\pi}{10^{20}} != \frac{\pi}{10^{21}}
e^{-50} != e^{-60}
12345678901234567891 != 12345678901234567890
2^{64}+1 != 2^{64}
2^{10} == 1024
5! == 120
\binom{5}{2} == 10
1/0 != 0
50\% == 0.5
50\% == 50
50 == 50\%
0.5 == 50\%
50 \text{ percent} == 50\%
5\% != 0.5
5000\% != 50\%
0.25\% != 0.25
0.25\% != \frac14
0.25\% == 0.0025
0.25 == 0.25\%
0\% == 0
33\frac{1}{3}\% == \frac13
18 \text{ dollars} == 18
18 apples == 18
€18 == 18
-\$5 == -5
5 \text{ cents} != \$5
5 \text{ dollars per hour} == \$5
\$5 == 2+3
5\text{ cm} == 5 \text{ centimeters}
5\,\mathrm{cm}^2 == 5\text{ square cm}
5 == 5\text{ cm}
60 \text{ km/h} == 60
60 \text{ miles per hour} == 60 \text{ mph}
5\text{ m} != 5\text{ cm}
5\text{ cm} != 5\text{ cm}^2
5 \text{ hours} != 5 \text{ minutes}
5 \text{ million} != 5
5 \text{ million} == 5000000
5 \text{ or more} != 5
5 \text{ squared} != 5
5k != 5
2x != 2
2 m != 2x
3i != 3
2\pi != 2
90° == 90^{\circ}
90 \text{ degrees} == 90^\circ
\frac{270}{7} == \frac{270}7\text{ degrees}
2\sqrt{3}\text{ cm} == \sqrt{12}
2\sqrt{3}\text{ cm} != 2\sqrt{3}\text{ kg}
52 == 52_8
52_{8} == 52_8
52_9 != 52_8
+5 == 5
-0 == 0
- 5 == -5
\pm 5 != 5
5 != \pm 5
\pm 5 == 5, -5
(-5) == -5
27 == 27.0
25 == 025
x = 5 == 5
5 == x=5
x = 10/2 = 5 == 5
2 + 3 = 5 == 5
2 + 2 = 5 != 5
x = 4 = 5 != 5
x > 5 != 5
x \neq 5 != 5
x \le 5 != 5
y = 3 + 2x == y = 2x + 3
y = 2x + 4 != y = 2x + 3
2x - y + 3 = 0 == y = 2x + 3
0 != 5x - 7y + 4 = 0
\sqrt{2} \approx 1.41 == \sqrt2
8, 3 == 3, 8
3 \text{ and } 8 == 3, 8
x = 3 \text{ or } x = 8 == 3, 8
3 \text{ or } 8 != 8
3 or 8 != 3
3; 8 != 8
3 \quad 8 != 8
3 \quad 8 != 11
3 \\ 8 != 8
3, 8, 9 != 3, 8
3, 3 != 3, 8
\{3, 8\} == 8, 3
\{3, 8\} != 8
1+\sqrt{19}, 1-\sqrt{19} == 1 \pm \sqrt{19}
1+\sqrt{19} != 1 \pm \sqrt{19}
\{-2, 1-\sqrt5, 1+\sqrt5\} == \{1\pm\sqrt{5},-2\}
(2, 1) != (1, 2)
(1,2) == \left( 1, 2 \right)
(x, y) = (1, 2) == (1,2)
(1.5, -13) == \left( \frac{3}{2}, -13 \right)
(1,2,3) != (1,2)
(1,200) != 1200
(12,102) == (12, 102)
\{1,2\} != (1,2)
(0, 3] != [0, 3]
[-2, 7] == x \in [-2,7]
-2 \le x \le 7 == [-2,7]
x > 2 == (2,\infty)
x \ge 2 != (2,\infty)
(3,\infty) \cup (-\infty, 2) == (-\infty, 2) \cup (3, \infty)
(3,\infty) != (-\infty, 2) \cup (3, \infty)
\begin{pmatrix} 0.2 \\ -3.6 \end{pmatrix} == \begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}
\begin{pmatrix} 1 \\ 2 \end{pmatrix} != \begin{pmatrix} 2 \\ 1 \end{pmatrix}
\frac{1}{\sqrt{3}} == \frac{\sqrt{3}}{3}
0.5\pi == \frac{\pi}{2}
0.1\pi == \frac{\pi}{10}
2√5 == \sqrt{20}
2*sqrt(5) == \sqrt{20}
(x+1)^2 == x^2+2x+1
(x+1)^2 != x^2+1
-5i + 6 == 6 - 5i
6 + 5i != 6 - 5i
\frac{\cos x}{\sin x} == \cot x
\log_2 8 == 3
yx == xy
East == \text{east}
\text{seat} != \text{east}
C == \text{(C)}
\textbf{(C) } 12 == C
B != \text{(C)}
A, C != C
\text{Yes} == yes
no != yes
\mathbf{42} == 42
\text{42} == 42
\boxed{42} == 42
42. == 42
\text{not } 42 != 42
5 \text{ (or 6)} != 5
2(3) == 6
(2)(3) != 5
\log_2(8) == 3
0.0000001x != 0.0000002x
0.1x == \frac{x}{10}
\sqrt{10^{20}+1} != 10^{10}
100,200 == 100, 200
500, 12 != 12,500
5^{\text{th}} == 5
\color{red}{5} == 5
\text{Answer: } 5 == 5
5 = x == 5
2x = 5 != 5
x=1, y=2 != x=2, y=1
\langle 1,2\rangle == (1,2)
\{\} == \emptyset
10\thinspace080 == 10080
10{\,}080 == 10080
2,500\pi == 2500\pi
\frac{1{,}000\sqrt{2}}{3} == \frac{1000\sqrt{2}}{3}
(1,200\pi) != 1200\pi
\pi+10^{-50} != \pi
12℃ == 12
12\textdegree == 12^\circ
12¢ != \$12
\text{USD } 12 == 12
{-}3 == -3
3 \equiv 4 != 4
2:15 != 4:30
\frac{1}{\sqrt2}, \frac{\sqrt2}{2} == \frac{\sqrt2}{2}
4, 4 != 4
2, 1 == ["1", "2"]
1 != ["1", "2"]
"""

WHOLE = [
    ("42", "42", 1),
    ("__Answer:__ 34", "34", 1),
    ("Answer is 34.", "34", 1),
    ("The answer must be 34.", "34", 1),
    ("The answer is **34**, found in 3 steps.", "34", 1),
    ("Final answer: 34 \u2705", "34", 1),
    ('{"answer": 34, "steps": 2}', "34", 1),
    ('{"answer": "1,200"}', "1200", 1),
    ("\\boxed{34}\n\n### 2 ways to check\nAdd them.", "34", 1),
    ("\\boxed{34}. Now check whether the answer is 35.", "34", 1),
    ("I do not think the answer is 4.", "4", 0),
    ("The answer is 5 times the number of", "5", 0),
    ("Answer:\n1. Count the apples.\n2. Then", "1", 0),
    ("Answer: We start with 12 apples and then", "12", 0),
    ("Answer: There are 12 apples. We eat 3, which leaves 9.", "12", 0),
    ("Answer: She has 18 eggs left", "18", 1),
    ("Answer: 4\nor 5", "4", 0),
    ("Answer:\n4\n5\n6", "4", 0),
    ("Final answer: 3\nFinal answer: 4", "4", 0),
    ("The answer is \\boxed{3}. The answer is \\boxed{4}.", "4", 0),
    ("The answer is \\boxed{3}.\nThe final answer is \\boxed{4}.", "4", 1),
    ("First: \\boxed{3}\nSecond: \\boxed{4}\nOne of these is right.", "4", 0),
    ("I got \\boxed{7}, but it might be off. Recounting: \\boxed{8}.", "8", 1),
    ("The first count is \\boxed{4}. The number of possible outcomes is \\boxed{8}.", "8", 1),
    ("\\boxed{\u20135}", "-5", 1),
    ("The answer is what is left of 5", "5", 0),
    ("The answer is that she has 5 left.", "5", 1),
    ("#### 42\n\n### 2 Further Notes\nNone.", "42", 1),
    ("**Answer:** 42", "42", 1),
    ("**Final Answer**: $42$", "42", 1),
    ("**Answer: 42**", "42", 1),
    ("### Final Answer\n\n42", "42", 1),
    ("Final answer:\n\\[\n\\frac{1}{2}\n\\]", "0.5", 1),
    ("Final Answer: The final answer is $42$. I hope it is correct.", "42", 1),
    ("Therefore, the answer is 3.5.", "3.5", 1),
    ("The answer is **$1,200**.", "1200", 1),
    ("The answer is 42 because 6 times 7 is 42.", "42", 1),
    ("The answer is 42 (see step 3).", "42", 1),
    ("The answer is -42.", "42", 0),
    ("Answer: She has 18 eggs left.", "18", 1),
    ("Answer: 18 eggs", "18", 1),
    ("Answer: yes", "Yes", 1),
    ("The answer is (B).", "B", 1),
    ("<think>7?</think><answer> 42 </answer>", "42", 1),
    ("<answer>The answer is 42.</answer>", "42", 1),
    ("<answer>\\boxed{42}</answer>", "42", 1),
    ("#### 1,200\n", "1200", 1),
    ("####42", "42", 1),
    ("Answer: 3*6=18\n#### 18", "18", 1),
    ("\\boxed 7", "7", 1),
    ("\\fbox{7}", "7", 1),
    ("\\boxed{7}<|im_end|>", "7", 1),
    ("The answer is not 42.", "42", 0),
    ("The answer is less than 42.", "42", 0),
    ("The answer is 41 or 42.", "42", 0),
    ("The answer is 41 or 42.", "41", 0),
    ("The answer is $41$, $42$ or $43$.", "41", 0),
    ("The answer is 41. Or maybe 42.", "41", 0),
    ("Answer: 41\nAnswer: 42", "42", 0),
    ("#### 41\n#### 42", "42", 0),
    ("### 1. Add them up\nWe add and", "1", 0),
    ("### Step 2\nWe add and", "2", 0),
    ("To find the answer: first add 3", "3", 0),
    ("So far the total is 42", "42", 0),
    ("The final answer is \\boxed{42", "42", 0),
    ("First \\boxed{14}, which is wrong. The final answer is \\boxed{1", "14", 0),
    ("<think>It must be \\boxed{42}, but let me check", "42", 0),
    ("<think>It must be \\boxed{42}</think>I do not know.", "42", 0),
    ("\\boxed{ }", "0", 0),
    ("I will use \\boxed{}. So \\boxed{3}.", "3", 1),
    ("\\boxed{4} or 5", "4", 0),
    ("\\boxed{4} or 5", "5", 0),
    ("It is $\\boxed{4}$. Or maybe $5$.", "4", 0),
    ("\\(\\boxed{4}\\) (or -4)", "4", 0),
    ("\\boxed{1/2} or 0.5", "0.5", 1),
    ("$\\boxed{\\frac13}$, or 0.333.", "1/3", 1),
    ("\\boxed{0.33} or 1/3", "0.33", 1),
    ("\\boxed{\\sqrt2} or 1.41", "\\sqrt2", 1),
    ("\\boxed{75} or 3/4", "75", 1),
    ("\\boxed{120}, or 2 hours.", "120", 1),
    ("\\boxed{12}, or 3 \\times 4.", "12", 1),
    ("\\boxed{3} or \\boxed{4}", "4", 0),
    ("\\boxed{3} or \\boxed{4}", "3", 0),
    ("$\\boxed{3}$, $\\boxed{4}$", "4", 0),
    ("1. \\boxed{3}\n2. \\boxed{4}", "4", 0),
    ("It might be \\boxed{3}. It could also be \\boxed{4}.", "4", 0),
    ("\\boxed{3}\\boxed{4}", "34", 0),
    ("The roots are \\boxed{3} and \\boxed{8}.", "8, 3", 1),
    ("\\boxed{1/2}, \\boxed{0.5}", "0.5", 1),
    ("\\boxed{3}. Wait, no: \\boxed{4}.", "4", 1),
    ("\\boxed{3}. Wait, no: \\boxed{4}.", "3", 0),
    ("The side is \\boxed{3}, so the area is \\boxed{9}.", "9", 1),
    ("\\boxed{3}. That was a slip.\nFinal answer: 4", "4", 1),
    ("\\boxed{3}. That was a slip.\nFinal answer: 4", "3", 0),
    ("\\boxed{3}. We checked it 2 ways, so the answer is correct.", "3", 1),
    ("\\boxed{3}\n\n### 2. Check\nIt holds.", "3", 1),
    ("\\boxed{7}", "Work.\nSo it is $\\boxed{7}$.", 1),
    ("\\boxed{1200}", "Work.\n#### 1,200", 1),
    ("\\boxed{10000000000000000}", 1e16, 1),
]


def score(completion, gold):
    return rewards.math(timeout=30)(completions=[completion], answer=[gold])[0]


@pytest.mark.parametrize("line", BOXED.strip().splitlines())
def test_boxed_answer(line):
    same = " == " in line
    answer, gold = line.split(" == " if same else " != ")
    assert score(f"So it is $\\boxed{{{answer}}}$.", gold) == same


@pytest.mark.parametrize(("completion", "gold", "expected"), WHOLE)
def test_whole_completion(completion, gold, expected):
    assert score(completion, gold) == expected
