SELECT name, count(*)
FROM customers JOIN orders ON customer = customers.id
GROUP BY customers.id ORDER BY name;
